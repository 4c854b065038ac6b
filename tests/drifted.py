"""A copy of a checkpoint whose matrices have moved a little, as a partial weight update leaves them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def drifted(source, folder, share):
    """Each matrix gets noise of this share of its standard deviation."""
    shutil.copytree(source, folder)
    random = torch.Generator().manual_seed(0)
    for file in sorted(folder.glob("*.safetensors")):
        tensors = load_file(file)
        for name, tensor in tensors.items():
            if tensor.ndim > 1:
                noise = share * tensor.float().std() * torch.randn(tensor.shape, generator=random)
                tensors[name] = (tensor + noise).to(tensor.dtype)
        save_file(tensors, file, metadata={"format": "pt"})
    return folder
