"""One module for each file format. `registry` lists them, and `format` has their contract."""
