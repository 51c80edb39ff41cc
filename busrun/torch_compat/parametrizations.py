"""The class that torch makes for a layer when it is parametrized."""

from torch import nn
from torch.nn.utils import parametrize

_PREFIX = "Parametrized"


def is_name_of_parametrized(name: str, kind: type) -> bool:
    """Whether a layer of that kind would get a class of that name, as `module:qualname`."""
    return name == f"{parametrize.__name__}:{_PREFIX}{kind.__name__}"


def fit_class(module: nn.Module) -> None:
    """To the parametrizations that have been put among its children, or taken out."""
    has_own_class = type(module).__module__ == parametrize.__name__ and type(module).__name__.startswith(_PREFIX)
    table = vars(module).get("_modules", {}).get("parametrizations")
    children = vars(table).get("_modules", {}) if isinstance(table, nn.ModuleDict) else {}
    wanted = {name for name, each in children.items() if isinstance(each, parametrize.ParametrizationList)}
    present = {name for name, each in vars(type(module)).items() if has_own_class and isinstance(each, property)}
    if wanted == present:
        return
    if has_own_class:
        module.__class__ = type(module).__bases__[0]
    if wanted:
        parametrize._inject_new_class(module)
    for name in wanted:
        parametrize._inject_property(module, name)
