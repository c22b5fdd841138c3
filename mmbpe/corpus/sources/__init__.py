"""Where bytes come from: local files, streams, zips and servers, and their folders."""
