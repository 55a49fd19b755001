"""One short file per published method, named as params name the method."""
