"""Tables and a chart, made from the results file alone."""
