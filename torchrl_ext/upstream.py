"""The private names of torch, tensordict and TorchRL that fusion and the collector rely on.

If a release lacks one, both run the plain way. Other failures in a trace have the same effect.
"""

from __future__ import annotations

from importlib import import_module
from operator import attrgetter
from typing import Any

MODES = (
    "tensordict.nn.probabilistic:_interaction_type",
    "tensordict.nn.utils:_composite_lp_aggregate",
    "tensordict.nn.utils:_skip_existing",
    "torchrl.modules.tensordict_module.rnn:recurrent_mode_state_manager",
)
NAMES = (
    "torch.overrides:_pop_mode_temporarily",
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch:_foreach_copy_",
    "torch:_C.DisableTorchFunction",
    "torch:_C._DisableTorchDispatch",
    "torch:_C.DispatchKeySet",
    "torch:_C._dispatch_key_for_device",
    "torch:_C._dispatch_key_parse",
    "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "torch:_C._dispatch_kernel_for_dispatch_key_is_fallthrough",
    "torch:UntypedStorage._cdata",
    "torch:ops.aten.add.Tensor._schema",
    "torch:ops.aten.add.Tensor._op_dk",
    "torch:_C._jit_get_schemas_for_operator",
    "torch:_C._len_torch_function_stack",
    "torch:_C._len_torch_dispatch_stack",
    "torch:_C._has_storage",
    "torch:_C._autograd._unsafe_set_version_counter",
    "torch:_C._autograd._top_saved_tensors_default_hooks",
    "torch:_C._are_functorch_transforms_active",
    "torch.overrides:_get_current_function_mode_stack",
    "torch.nn:RNNBase._update_flat_weights",
    "torch.backends:ContextProp",
    "torch.distributions:Distribution._validate_args",
    "tensordict:TensorDict._new_unsafe",
    "tensordict:TensorDict._td_dim_names",
)
# Only the collector needs these. Looking for them imports TorchRL, which changes torch's settings.
TORCHRL_NAMES = (
    *MODES,
    "torchrl._comm.backends:_get_service_backend",
    "torchrl.envs.common:_EnvWrapper",
    "torchrl.envs:EnvBase._complete_done",
    "torchrl.envs:EnvBase._has_dynamic_specs",
    "torchrl.envs:EnvBase._rollout_nonstop",
    "torchrl.envs:EnvBase._rollout_stop_early",
    "torchrl.envs:EnvBase._step_and_maybe_reset",
    "torchrl.envs:EnvBase._step_mdp",
    "torchrl.envs.utils:_make_compatible_policy",
    "torchrl.envs.utils:_terminated_or_truncated",
    "torchrl.collectors.utils:_maybe_normalize_replay_buffer_tensordict_device",
    "torchrl.collectors:Collector._make_carrier",
    "torchrl.collectors:Collector._maybe_setup_policy_env_transforms",
    "torchrl.collectors:Collector._should_use_random_frames",
)
# Without one of these, accelerators run torch's own kernels.
INDUCTOR_NAMES = (
    "torch._inductor.compile_fx:compile_fx",
    "torch._inductor.choices:InductorChoices.can_fuse",
    "torch._inductor.virtualized:V.set_choices_handler",
    "torch._guards:TracingContext",
    "torch._guards:detect_fake_mode",
    "torch._guards:tracing",
    "torch._subclasses:FakeTensorMode",
    "torch.fx.experimental.proxy_tensor:make_fx",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv",
    "torch.utils._triton:has_triton",
    "torch:_C._DisableAutocast",
)
COLLECTOR_ATTRIBUTES = (
    *("_carrier", "_carrier_has_no_device", "_cast_to_env_device", "_frames", "_iter"),
    *("_cast_to_policy_device", "_compact_next_keys", "_ignore_rb", "_increment_frames"),
    *("_maybe_set_truncated", "_policy_output_keys", "_postproc", "_record_replay_write"),
    *("_record_stepped_frames", "_start_new_trajectories", "_traj_pool._traj_id", "_use_buffers"),
    *("_weight_update_lock", "_wrapped_policy_uncompiled"),
)


def find(name: str, default: Any = None) -> Any:
    """What "MODULE:ATTRIBUTE" names, or the default."""
    module, _, path = name.partition(":")
    try:
        return attrgetter(path)(import_module(module))
    except (ImportError, AttributeError):
        return default


def inductor_obstacle() -> str | None:
    absent = [name for name in INDUCTOR_NAMES if find(name) is None]
    return f"this version of torch lacks {absent[0]}" if absent else None


def extension_problem() -> str | None:
    """What to tell a user if TorchRL's C++ extension does not load."""
    try:
        import_module("torchrl._torchrl")
    except (ImportError, OSError) as error:
        mismatch = "symbol" in str(error).lower()
        cause = "it was built for another torch" if mismatch else str(error)
        return (
            f"TorchRL's C++ extension does not load ({cause}), so its PrioritizedSampler and "
            "prioritized replay buffers fail. torchrl_ext itself does not need it. To use them, "
            "install the torch that this TorchRL was released for, or build TorchRL from source."
        )
    return None


def obstacle(collector: object = None, with_torchrl: bool = True) -> str | None:
    """Which name is missing, if any: of the libraries, or of a `Collector` that is built."""
    names = (*NAMES, *TORCHRL_NAMES) if with_torchrl else NAMES
    absent = [name for name in names if find(name, names) is names]
    for path in COLLECTOR_ATTRIBUTES if collector is not None else ():
        try:
            attrgetter(path)(collector)
        except AttributeError:
            absent.append(f"Collector.{path}")
    return f"this version of torch or TorchRL lacks {absent[0]}" if absent else None
