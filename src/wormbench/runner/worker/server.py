"""The worker's side of the protocol: build the model, and reply to each request."""

import os
import random
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from wormbench.core.task import Task
from wormbench.core.task_registry import find_task
from wormbench.errors import WormbenchError, explain_missing_extras
from wormbench.runner import environment
from wormbench.runner.isolation.variables import hash_environment
from wormbench.runner.protocol import Arrays, Message, read_message
from wormbench.runner.worker import model_loader, serialization
from wormbench.runner.worker.stepper import GAP_VALUES, Stepper, is_streaming_model

OPERATION_LABELS = {"describe": "Building the model", "load": "Loading the fitted model"}


class Worker:
    """Holds one model. The method `_handle_OP` handles the requests whose `op` is OP."""

    def __init__(
        self, send_message: Callable[[Message], None], workdir: Path | None = None
    ) -> None:
        self._send_message = send_message
        self._workdir = workdir
        self._has_checked_training_mode = False
        self._model: Any = None
        self._stepper: Stepper | None = None
        self._task: Task[Any]  # set by `_build_model`

    def handle_request(self, request: Message) -> Message:
        return getattr(self, f"_handle_{request.fields['op']}")(request)

    def _handle_describe(self, request: Message) -> Message:
        variable_digests = hash_environment()  # before the model can change any variable
        model, device = self._build_model(request.fields)
        is_imported = len(request.fields["model"]) == 1  # the host sent only its name
        package = model_loader.find_package(type(model)) if is_imported else None
        is_streaming = is_streaming_model(model)
        return _build_reply(
            uses_graph=bool(getattr(model, "uses_graph", False)),
            device=device,
            gpus=environment.list_usable_gpus() if device.startswith("cuda") else [],
            uses_behaviour=bool(getattr(model, "uses_behaviour", False)),
            pretrained=_get_pretrained_name(model),
            streaming=is_streaming,
            context=Stepper(model).context if is_streaming else None,
            code=model_loader.hash_imported_code(package),
            package=package,
            variables=variable_digests,
            environment=environment.compute_environment_digest(),
            libraries=environment.get_imported_versions(),
        )

    def _handle_fit(self, request: Message) -> Message:
        fields = request.fields
        data_was_read = threading.Event()
        model, device = self._build_model(fields)
        model.fit(
            self._task.unpack_training_set(
                fields["data"],
                request.arrays,
                seed=fields["seed"],
                device=device,
                workdir=self._workdir or Path(tempfile.mkdtemp()),
                progress=self._report_progress,
                on_read=data_was_read.set,
            )
        )
        self._model = model
        state = serialization.save_model(model)
        return _build_reply(
            state,
            device=device,
            trained=data_was_read.is_set(),
            libraries=environment.get_imported_versions(),
            deterministic=getattr(model, "deterministic", False) is True,
        )

    def _handle_load(self, request: Message) -> Message:
        """Restore the state that a fit of the same model returned. The host never decodes it."""
        model, _ = self._build_model(request.fields)
        self._model = serialization.restore_model(model, request.arrays)
        return _build_reply(libraries=environment.get_imported_versions())

    def _handle_predict(self, request: Message) -> Message:
        _disable_tf32()
        values = {**request.fields, **request.arrays}
        arguments = [values[name] for name in request.fields["arguments"]]
        return self._build_output_reply(self._model.predict(*arguments))

    def _handle_step(self, request: Message) -> Message:
        if not self._stepper or request.fields["first"]:
            _disable_tf32()
            self._stepper = Stepper(self._model)
            self._stepper.reset()
        arguments = [request.arrays[name] for name in GAP_VALUES if name in request.arrays]
        return self._build_output_reply(self._stepper.step(*arguments))

    def _build_output_reply(self, output: Any) -> Message:
        fields = {}
        if not self._has_checked_training_mode:
            self._has_checked_training_mode = True
            fields["training_mode"] = _find_modules_in_training_mode(self._model)
        return _build_reply({"output": self._task.encode_output(output)}, **fields)

    def _build_model(self, fields: dict[str, Any]) -> tuple[Any, str]:
        """Return a new model, and the device that was selected for it."""
        self._task = find_task(fields["task"])
        with model_loader.detect_preloadable_imports(
            fields.get("preloaded"), lambda name: self._send_message(_build_reply(preload=name))
        ):
            model_class = model_loader.find_class(fields["model"], fields["task"])
        device = environment.select_device(fields["device"])
        _seed_generators(fields["seed"])
        model = model_loader.build_model(
            model_class, fields["settings"], seed=fields["seed"], device=device
        )
        return model, device

    def _report_progress(self, completed: int, total: int) -> None:
        fraction = float(completed / max(total, 1))
        self._send_message(Message({"op": "progress", "fraction": fraction}))


def serve_requests() -> None:
    """Reply to the requests on standard input until it closes, and then exit the process."""
    # Keep the two streams private, so that whatever the model prints goes to the log.
    request_stream = os.fdopen(os.dup(0), "rb")
    reply_stream = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)

    def send_message(message: Message) -> None:
        reply_stream.write(message.encode())
        reply_stream.flush()

    serialization.install_multiprocessing_reducer()
    workdir = os.environ.get("WORMBENCH_WORKDIR")
    worker = Worker(send_message, Path(workdir) if workdir else None)
    while True:
        try:
            request = read_message(request_stream.read)
        except EOFError:
            os._exit(0)  # without waiting for the model's threads
        try:
            with explain_missing_extras():
                reply = worker.handle_request(request)
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            reply = Message({"op": "error", "message": _format_error(error, request.fields["op"])})
        send_message(reply)


def _build_reply(arrays: Arrays | None = None, /, **fields: Any) -> Message:
    return Message({"op": "done", **fields}, arrays or {})


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _disable_tf32() -> None:
    """Use float32 on a GPU. With TF32, a convolution's output depends on the input's length."""
    if torch := sys.modules.get("torch"):
        # PyTorch has several switches, and raises if they disagree when one is read.
        torch.backends.fp32_precision = "ieee"
        torch.backends.cudnn.allow_tf32 = False
        torch.set_float32_matmul_precision("highest")


def _get_pretrained_name(model: Any) -> str | None:
    """Read `model.pretrained`, which may also be a bool or the pretrained network itself."""
    pretrained = getattr(model, "pretrained", None)
    if pretrained is None or pretrained is False:
        return None
    return pretrained if isinstance(pretrained, str) else "unnamed weights"


def _find_modules_in_training_mode(model: Any) -> list[str]:
    """Name the model's PyTorch modules whose dropout or batch normalisation is still training."""
    if not (torch := sys.modules.get("torch")):
        return []
    attributes = {f"self.{name}": value for name, value in getattr(model, "__dict__", {}).items()}
    names = []
    for name, value in {"self": model, **attributes}.items():
        items = value if isinstance(value, list | tuple) else [value]
        modules = [item for item in items if isinstance(item, torch.nn.Module)]
        layers = (layer for module in modules for layer in module.modules())
        if any(layer.training and _depends_on_training_mode(layer) for layer in layers):
            names.append(name)
    return names


def _depends_on_training_mode(layer: Any) -> bool:
    class_name = type(layer).__name__
    dropout_rate = getattr(layer, "p" if "Dropout" in class_name else "dropout", 0)
    return "BatchNorm" in class_name or (isinstance(dropout_rate, float) and dropout_rate > 0)


def _format_error(error: BaseException, operation: str) -> str:
    """Describe `error` with its innermost frame in the user's code, or else in a library."""
    if isinstance(error, WormbenchError):
        return str(error)
    external_frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if Path(frame.filename).is_file()
        and not Path(frame.filename).is_relative_to(environment.PACKAGE_DIRECTORY)
    ]
    user_frames = [
        frame for frame in external_frames if not environment.is_installed(frame.filename)
    ]
    message = f"{OPERATION_LABELS.get(operation, operation)} raised {type(error).__name__}: {error}"
    if frames := user_frames or external_frames:
        message += f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})"
    return message
