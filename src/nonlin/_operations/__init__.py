"""PyTorch's and NumPy's operations as expressions. A formula's first such call loads it, or any trace beside PyTorch.

pytorch    the table of PyTorch's functions, methods and operators
numpy      the table of NumPy's and SciPy's
kinks      entries that choose a value or a slope at a kink, a tie or NaN
special    entries that take some care to be accurate
reducing   reductions, norms, softmax and dropout
axes       sizes and new axes
casts      dtypes and devices
calls      finds a call's entry and binds its arguments
autograd   refuses no_grad and custom Functions during a trace
constants  tells a tensor that a formula makes from one that it captures
stable     rewrites x·σ(x), log(1 + eˣ) and the gelus into their stable forms, with the algebra of `products`
"""
