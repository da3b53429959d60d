"""The backend of torch.compile. It rewrites Dynamo's graph into ordinary autograd calls.

backend    the options, and the passes in their order
nodes      what a node is: its value, its sizes, and whether it is known to do nothing but compute
storages   which tensors share memory, which may change, and which autograd keeps
tidying    exact rewrites that clear the way for fusion
members    the nodes that the operation table understands, and why it does not understand the others
partition  gathers those into groups, and says where each runs
stretches  a group as one op, which equal groups share
planning   what each stretch keeps for the backward pass, and which tensors have recipes
running    a stretch at run time: its guard, its kernel, or else its original operations
layouts    the memory order that PyTorch gives a stretch's results
regions    graphs within the graph, such as a checkpoint's
"""
