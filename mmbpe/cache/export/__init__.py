"""`mmbpe export` of a cache: as a portable one, or in the format of another tool."""
