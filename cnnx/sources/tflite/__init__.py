"""Load TFLite files: parse the flatbuffer, import it into TensorFlow, and run it in LiteRT."""
