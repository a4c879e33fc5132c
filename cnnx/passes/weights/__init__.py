"""Store each weight once, and in no wider a dtype than the source stores it in.

`decoding` and `sharing` give such constants a `WeightEncoding`, `derivation` extends it through
each rewrite, and `storage` writes it as nodes.
"""
