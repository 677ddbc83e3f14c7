"""What all ops share: building kernels, planning a launch, and the ties to torch.

A small op costs less than torch's dispatcher, so the work is split by how often it has to be done.

1. **Once for each kernel and dtype,** `launch/build.py` compiles one source file. So the wheel
   stays pure Python.
2. **Once for each combination of shapes, strides and scalars,** Python checks the call and works
   out a `LaunchPlan`.
3. **On every later call,** `csrc/shortcut/` finds the plan, allocates the outputs and runs the
   kernel. It declines whatever torch might want to intercept.
4. **With gradients,** the first call's `save` and `backward` are recorded, and a generic C++ node
   (`csrc/autograd/`) replays them.

The shortcut is optional. It does not use torch's stable C++ interface, which reaches a tensor only
through the dispatcher, so it is rebuilt for each torch version.
"""
