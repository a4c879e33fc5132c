"""Check that the support table is complete and up to date."""

from keras import applications

from tools.docs import generate_support_table
from tools.verify_keras_applications import APPLICATION_NAMES


def test_every_keras_layer_has_case():
    covered_layers = set.union(*generate_support_table.find_covered_layers())
    assert covered_layers == generate_support_table.get_public_layers()


def test_support_table_is_up_to_date():
    actual = generate_support_table.PAGE_PATH.read_text("utf-8")
    expected = generate_support_table.render_page()
    assert actual == expected, "Run python -m tools.docs.generate_support_table"


def test_application_names_cover_every_family():
    constructors = {name: value for name, value in vars(applications).items() if callable(value)}
    families = {constructor.__module__ for constructor in constructors.values()}
    assert {constructors[name].__module__ for name in APPLICATION_NAMES.split()} == families
