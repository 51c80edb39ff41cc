"""Files and functions of torch's by which a stack shows what it is doing. Checked against torch 2.6 and 2.13."""

MODULE_CALL = ("/torch/nn/modules/module.py", "_call_impl")
LOADER_WAIT = ("/torch/utils/data/dataloader.py", "_try_get_data")
COMPILERS = (
    # Not the files that stay on the stack while compiled code runs, such as eval_frame.py and output_code.py.
    *("/torch/_dynamo/convert_frame.py", "/torch/_inductor/compile_fx.py", "/torch/_inductor/async_compile.py"),
    *("/torch/utils/cpp_extension.py", "/triton/compiler/", "/triton/runtime/autotuner.py", "/numba/core/compiler.py"),
)
DOINGS = (
    ("/torch/utils/data/dataloader.py", None, "it loads a batch"),
    ("/torch/distributed/distributed_c10d.py", None, "it waits in a collective"),
    ("/torch/autograd/__init__.py", "backward", "it is in the backward pass"),
    ("/torch/serialization.py", "save", "it saves a file"),
    (*MODULE_CALL, "it is in the forward pass"),
)
