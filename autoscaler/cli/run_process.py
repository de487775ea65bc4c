"""The process of `autoscaler run`. Its main thread makes no call, so that nothing can keep it from stopping."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import structlog

from autoscaler.cli.failure import BAD_INPUT, CHECK_FAILED, Failure
from autoscaler.cli.run_billing import warn_of_billing
from autoscaler.cli.run_reload import reload
from autoscaler.cli.run_tenure import Tenure
from autoscaler.cli.setup import check_user_data, loaded
from autoscaler.cli.signals import ReloadSignal, StopSignal
from autoscaler.controller.post import Post

if TYPE_CHECKING:
    from autoscaler.alerts.notifier import Notifier

SIGN_OFF_S = 1.5
SIGNALS_S = 0.1

log = structlog.get_logger()


def serve(path: Path, hangups: ReloadSignal) -> None:
    with loaded(path, strict=True, logs=True) as config:
        check_user_data(config)
        post = Post(config)
        tenure = Tenure(post)
    _serve_web(post)
    alerts = _Alerts(post)
    alerts.start_if_configured()

    def reload_when_asked() -> None:
        while True:
            hangups.wait()
            reload(tenure, alerts.start_if_configured)

    stop = StopSignal()
    leading = _in_background(tenure.run)
    _in_background(reload_when_asked)
    while stop.number is None and leading.is_alive():
        time.sleep(SIGNALS_S)

    failure = tenure.failure
    if failure and not tenure.started:
        raise failure
    _within(SIGN_OFF_S, lambda: warn_of_billing(post))
    if stop.number is None:
        _within(SIGN_OFF_S, alerts.flush)
        os._exit(failure.status if failure else CHECK_FAILED)
    led = post.controller is not None
    _within(SIGN_OFF_S, tenure.sign_off, alerts.flush)
    left = "the VMs keep working; `autoscaler down` removes them" if led else "it was not in charge of the fleet"
    log.info("stopped", message=left)
    # A call to a cloud may hang on a worker's thread. Every step survives being cut off, so it is not waited for.
    os._exit(0)


def _serve_web(post: Post) -> None:
    if not post.config.listen:
        return
    from autoscaler.web.action_token import ActionToken
    from autoscaler.web.server import CannotListen, WebServer

    token = None
    try:
        token = None if post.config.listen.token else ActionToken.of(post.config)
    except (OSError, RuntimeError) as error:
        # The VMs need their controller more than the dashboard needs its buttons.
        problem = f"the dashboard takes no action, as its token cannot be kept ({error})"
        log.warning("config", message=f"{problem}: let this user write there, or set `listen_token`")
    try:
        server = WebServer(post, post.config.listen, token)
    except CannotListen as error:
        raise Failure(BAD_INPUT, str(error)) from None
    server.start()
    log.info("listening", url=server.url, **({"token_file": str(token.file)} if token else {}))


class _Alerts:
    """A reload may add `notify`."""

    def __init__(self, post: Post) -> None:
        self._post = post
        self._notifier: Notifier | None = None

    def start_if_configured(self) -> None:
        if self._post.config.notify and not self._notifier:
            from autoscaler.alerts.notifier import Notifier

            self._notifier = Notifier(self._post)
            self._notifier.start()

    def flush(self) -> None:
        if self._notifier:
            self._notifier.stop(SIGN_OFF_S)


def _in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _within(seconds: float, *works: Callable[[], None]) -> None:
    until = time.monotonic() + seconds
    for thread in [_in_background(work) for work in works]:
        thread.join(max(0, until - time.monotonic()))
