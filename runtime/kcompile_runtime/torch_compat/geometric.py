"""What kcompile uses of torch-geometric, whose import takes seconds.

torch 2.16 has no `torch.jit.script`, which torch-geometric 2.8 calls on two dataclasses as it is
imported. They work unscripted, so a stand-in serves for the length of the import.
"""

import torch

_lacks_script = not hasattr(torch.jit, "script")
if _lacks_script:
    vars(torch.jit)["script"] = lambda unscripted: unscripted
try:
    from torch_geometric.data import Batch, Data
    from torch_geometric.nn import TransE
    from torch_geometric.nn.conv.gcn_conv import gcn_norm
    from torch_geometric.utils import cumsum, scatter, softmax, to_undirected
finally:
    if _lacks_script:
        del torch.jit.script

__all__ = ["Batch", "Data", "TransE", "cumsum", "gcn_norm", "scatter", "softmax", "to_undirected"]
