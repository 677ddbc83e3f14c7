"""From a captured graph to the one that the runtime plans.

It is the second of five stages:

1. The model is captured with free sizes, in a forked child, and the graph rules run.
   `graph/following/` notes what its code reads, and refuses whatever `trust.py` does not know.
   Dynamo's guards are not used, since its calls cost more than a small model does, and since they
   miss a patched class.
2. It is lowered. Linear layers and convolutions get packed weights, with bias, batch norm and
   activation folded in, and layers on one input merge. The matrix product is our own, since torch's
   packed ones allocate and cannot be called from the loop. An op that could tell our kernels'
   layouts from torch's, such as a custom op, gets the traced ones. For a narrow product, each input
   is rounded once, inside the norm or the gate that makes it if there is one.
3. The first call is recorded with its sizes as symbols. Lifetimes become offsets in one arena, and
   a separate verifier rejects any overlap. An op that has no rule in symbols is one step for torch,
   and planning resumes at the next result whose shape was traced.
4. A new shape is planned by evaluating those symbols, or recorded again if an assumption fails. The
   128 latest plans are kept, with at most 64 MiB of constants.
5. Every call runs consecutive kernels in one C++ loop, which releases the GIL. Other ops go through
   torch.
"""
