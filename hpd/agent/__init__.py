"""The agent: the code that runs attempts on one node, whether that is local or in a cluster."""
