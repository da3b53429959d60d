"""The backend of torch.compile. It rewrites Dynamo's graph into ordinary autograd calls.

backend      the passes in their order, under the user's `options`
regions      gives checkpoints, autograd Functions and forward mode back their eager meaning
nodes        what a node is: its value, its sizes, and whether it is known to do nothing but compute
storages     which tensors share memory, which may change, and which autograd keeps
tidying      rewrites that clear the way for fusion: `views`, `pieces`, `disguises` and `sharing`, through `editing`
members      the nodes that the operation table understands, and why it does not understand the others
partition    gathers those into groups, and says where each runs
stretches    a group as one op, which equal groups share, with the `rounding` of eager code
profit       whether a group's kernel pays
planning     what each stretch is `keeping` for the backward pass, and which tensors have recipes
peaks        holds the plan's `footprint` against eager's
assembling   the plan as a graph
running      a stretch at run time: its guard, then its kernel with eager's `layouts`, or else its original calls
explain      watches one call, and gives an `explanation`
"""
