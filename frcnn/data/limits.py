"""What is refused as too large. Each limit is well above real use; docs/data.md lists them."""

MAX_JSON_BYTES = 8 * 2**30  # LVIS's training file is 1 GB
MAX_TEXT_BYTES = 256 * 2**20  # an XML file, a YOLO label file or a list of pictures
MAX_YAML_BYTES = 4 * 2**20
MAX_XML_DEPTH = 100
MAX_PIXELS = 500_000_000
MAX_OBJECTS = 100_000  # in one picture
MAX_CLASSES = 100_000
MAX_FILES = 20_000_000  # under data.root
