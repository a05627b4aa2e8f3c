"""The daemon: joins the scheduler to the store, the samplers, the node and the clients."""
