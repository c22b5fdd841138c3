"""One module a format, each with `read(reading)`, and `plan(reading, cutter)` if it can be split.

`read` yields batches of any size whose bytes are not yet checked. Before it reports a bad record
it yields the documents that came first, so that nothing past a limit is reported.
"""
