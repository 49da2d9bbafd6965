"""Holding a model's weights against its config, from the safetensors headers alone.

transformers loads empty tensors of the stored shapes into a network on the meta device. So tied,
renamed and fused weights are matched by the very code that will match them in a run.
"""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import str_to_torch_dtype
from transformers.quantizers import AutoHfQuantizer

from lawful_prereg.errors import InvalidInput, Problems, show
from lawful_prereg.seal.canonical import read_json
from lawful_prereg.seal.model_files import model_files
from lawful_prereg.text import counted

_WHOLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_NOT_FOR_TEXT = re.compile(
    r"\.(attn|attention)\.(masked_bias|bias|causal_mask)$|\.inv_freq$"  # Constants, once stored.
    r"|(^|[._])(vision|visual|audio|multi_modal|mtp)[._]"  # Other senses; speculative decoding.
)


def build_on_meta(folder: Path, config: Any) -> tuple[Any, list[str]]:
    """Build the model in `folder` on torch's meta device, where tensors have shapes and no data.

    Returns the network, and the names of the stored weights that it would leave unused. Refuses
    weights that are missing, unreadable or of the wrong shape.
    """
    stored = _stored_tensors(folder, config)
    network_class, config = _causal_class(config)
    quantised = _quantisation(config)
    try:
        with _quietly():
            network, report = network_class.from_pretrained(
                None,
                config=config,
                state_dict=stored,
                dtype=torch.float32,
                attn_implementation="eager",
                device_map="meta",
                use_kernels=False,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except ImportError as error:
        what = f"its {quantised} quantisation" if quantised else "it"
        raise InvalidInput(f"{what} needs a library that is missing: {_line(error)}") from None
    except Exception as error:  # transformers raises many kinds for files that it cannot use.
        if not quantised:
            raise InvalidInput(_why_unbuilt(error)) from None
        # Some quantisers work only on their own device, so their weights are matched in the run.
        with torch.device("meta"):
            return network_class(config), []
    _require_complete(report)
    return network, sorted(n for n in report["unexpected_keys"] if not _NOT_FOR_TEXT.search(n))


def _why_unbuilt(error: Exception) -> str:
    """The message for an error that transformers raised while it matched the weights."""
    if "CONVERSION" in str(error):  # Its own message points to a report that is not shown.
        return (
            "weights that are fused on loading, such as the experts', do not fit together: one is "
            "missing or of the wrong shape; save the model again"
        )
    return f"transformers cannot build it from config.json and the weights: {_line(error)}"


def _require_complete(report: dict[str, Any]) -> None:
    """Refuse weights that transformers' loading report lists as missing or of the wrong shape."""
    problems = Problems()
    remedy = "correct config.json, or save the model again"
    if missing := sorted(report["missing_keys"]):
        problems.add(
            f"its files lack {counted(len(missing), 'weight')} that config.json calls for, "
            f"{show(missing, 200)}; {remedy}"
        )
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, wanted = mismatched[0]
        others = f" (as with {len(mismatched) - 1} more)" if len(mismatched) > 1 else ""
        problems.add(
            f"the weight {name} has the shape {list(found)}, but config.json calls for "
            f"{list(wanted)}{others}; {remedy}"
        )
    problems.raise_any()


def _stored_tensors(folder: Path, config: Any) -> dict[str, torch.Tensor]:
    """An empty tensor for each stored weight, by name. Refuses files that could not be frozen."""
    pinned = {path.name for path in model_files(folder)}
    stored: dict[str, torch.Tensor] = {}
    for name in _weight_files(folder, config):
        if not (folder / name).is_file():
            raise InvalidInput(f"{name}, which holds its weights, is missing; download it")
        if name not in pinned:
            raise InvalidInput(
                f"its weights are in {name}, and only model*.safetensors can be frozen; save the "
                "model again with save_pretrained"
            )
        try:
            stored.update(_empty_tensors(folder / name))
        except SafetensorError as error:
            raise InvalidInput(
                f"{name} is cut short or is no safetensors file ({error}); download it again"
            ) from None
    return stored


def _empty_tensors(path: Path) -> Iterator[tuple[str, torch.Tensor]]:
    """Each name in a safetensors file, with a meta tensor of the stored shape and dtype."""
    with safe_open(path, "numpy") as file:  # For torch it would reserve memory for the whole file.
        for name in file.keys():  # noqa: SIM118
            header = file.get_slice(name)
            dtype = str_to_torch_dtype.get(header.get_dtype(), torch.uint8)
            yield name, torch.empty(header.get_shape(), dtype=dtype, device="meta")


def _weight_files(folder: Path, config: Any) -> list[str]:
    """The names of the files from which transformers would load the weights."""
    sharded = (folder / _INDEX).is_file() and not (folder / _WHOLE).is_file()
    entry = getattr(config, "transformers_weights", None) or (_INDEX if sharded else _WHOLE)
    if entry == _WHOLE and not (folder / _WHOLE).is_file():
        raise InvalidInput(f"it has neither {_WHOLE} nor {_INDEX}; download the one that it lacks")
    if not entry.endswith(".json"):
        return [entry]
    index = read_json(folder / entry, entry)
    if not isinstance(index, dict) or not isinstance(index.get("weight_map"), dict):
        raise InvalidInput(f"{entry} has no weight_map; download it again")
    return sorted(set(map(str, index["weight_map"].values())))


def _causal_class(config: Any) -> tuple[Any, Any]:
    """The class and config that `AutoModelForCausalLM` would choose. For a multimodal model, these
    may be the text model's alone."""
    network_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if network_class.config_class is not config.sub_configs.get("text_config"):
        return network_class, config
    text = copy.deepcopy(config.get_text_config())
    if getattr(config, "quantization_config", None):
        text.quantization_config = config.quantization_config
    return network_class, text


def _quantisation(config: Any) -> str | None:
    """The name of the model's quantisation method, if it has one. Refuses a method that
    transformers does not know, since it would load those weights as plain numbers."""
    settings = getattr(config, "quantization_config", None)
    if not settings:
        settings = getattr(config.get_text_config(), "quantization_config", None)
    if not settings:
        return None
    bitsandbytes = settings.get("load_in_8bit") or settings.get("load_in_4bit")
    method = "bitsandbytes" if bitsandbytes else settings.get("quant_method")
    with _quietly():
        known = method and AutoHfQuantizer.supports_quant_method(settings)
    if not known:
        raise InvalidInput(
            f"transformers cannot read its quantisation {show(method)}; use the unquantised model"
        )
    return str(method)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence transformers' warnings inside the block, and turn off its progress bars."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _line(error: Exception) -> str:
    """An error's message, on one short line."""
    return " ".join(str(error).split())[:300]
