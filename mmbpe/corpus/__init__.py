"""The reading layer: inputs become pieces of work, and pieces become batches of documents."""
