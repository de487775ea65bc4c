"""The class that a provider implements."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Generic, TypeVar

from autoscaler.provider.checks import Check, Finding, Policy, Rehearsal
from autoscaler.provider.errors import InvalidRequest, ProviderError
from autoscaler.provider.settings import Settings
from autoscaler.provider.values import (
    Context,
    Instance,
    LaunchRequest,
    Machine,
    OptionsT,
    Pending,
    UserDataFormat,
    VmIdentity,
)

SettingsT = TypeVar("SettingsT", bound=Settings)


class Provider(ABC, Generic[SettingsT, OptionsT]):
    """One entry under `clouds`.

    The constructor, `check_machine`, `placements`, `vm_settings`, `vm_identity`, `policy` and the scripts work
    offline, with no credentials, and without importing the cloud's SDK. The other methods are called from one thread at
    a time. Each ends within a deadline, does not retry, and raises only subclasses of `ProviderError`.
    """

    settings_model: ClassVar[type[Settings]] = Settings
    """The keys of the cloud's entry, apart from `provider` and `clearml`."""
    options_model: ClassVar[type[Settings]] = Settings
    """The keys under a machine's `options`. They are stored with each launch, so they hold no secret."""
    user_data_format: ClassVar[UserDataFormat] = UserDataFormat.SCRIPT
    user_data_limit: ClassVar[int | None] = None
    """Bytes, before any base64."""
    launch_limit: ClassVar[int] = 100
    """The most VMs in one request."""
    listing_interval: ClassVar[float] = 10.0
    """Seconds between two listings."""
    listing_lag: ClassVar[float] = 30.0
    """Seconds for which a new VM may be missing from listings."""

    def __init__(self, context: Context, settings: SettingsT) -> None:
        self.context = context
        self.settings = settings

    @property
    def scope(self) -> str:
        """Where `list` looks, such as a region. While a cloud has VMs, a config that changes this is refused."""
        return ""

    @property
    def shareable(self) -> bool:
        """Whether one process may launch while another launches or terminates, as `probe` does beside `run`."""
        return True

    def account(self) -> str | None:
        """A stable id of the account that the credentials reach now, or None if `scope` already settles that.

        Another account's listing is empty, which must not be taken to mean that the VMs are gone. So ask the cloud
        each time, by a call that needs no permission of its own.
        """
        return None

    def check_machine(self, machine: Machine[OptionsT]) -> Mapping[str, str]:
        """Mistakes that show offline: a message for each key at fault, such as `image` or `options.subnets`."""
        return {}

    def verify(self, machine: Machine[OptionsT]) -> None:
        """Raise `InvalidRequest` if what is in the cloud would refuse every launch of this machine. Change nothing."""
        return

    def placements(self, machine: Machine[OptionsT]) -> Sequence[str]:
        """The zones or subnets to try, best first. The empty string leaves the choice to the cloud."""
        return [""]

    def vm_settings(self, machine: Machine[OptionsT]) -> Mapping[str, Any]:
        """As JSON, the options that shape a VM. When they change, running VMs are replaced, so leave defaults out."""
        return machine.options.model_dump(mode="json", exclude_unset=True)

    @abstractmethod
    def vm_id_script(self) -> str:
        """Bash that prints the `Instance.id` of the VM that it runs on, needing only bash and python3."""

    def spot_notice_script(self) -> str | None:
        """Bash that a spot VM keeps running, needing only bash and python3. It is started again if it fails.

        It ends when the cloud gives notice, and prints the number of seconds that the VM has left.
        """
        return None

    def deallocate_script(self, machine: Machine[OptionsT]) -> str | None:
        """For a cloud that bills a powered-off VM: bash that ends the bill of its own VM, needing only python3.

        A VM runs it just before it powers itself off, with the pool's proxy variables, for up to ten minutes. At boot
        it is run with `--check`: it then changes nothing, and its exit status says whether it would succeed.
        """
        return None

    def vm_identity(self, machine: Machine[OptionsT]) -> VmIdentity | None:
        """Without one, the machine can use no secret references, and registries only by password."""
        return None

    def resolve(self, machine: Machine[OptionsT], placement: str) -> Mapping[str, Any]:
        """Look up, as JSON, whatever could change between a launch and its replay, such as the newest image."""
        return {}

    @abstractmethod
    def launch(self, request: LaunchRequest[OptionsT]) -> Sequence[Instance] | Pending:
        """Create between one and `request.count` VMs, without waiting for them to boot.

        A second call with the same request creates nothing and returns the VMs of the first.

        Where the cloud answers later, return `Pending` and do not wait: the same request is passed again until
        there is an outcome. Keep the operation in memory under `request.key`, and replay the call if it is not
        there. While VMs may yet come of it, raise only `Unclear` or `Throttled`.
        """

    @abstractmethod
    def list(self) -> Sequence[Instance]:
        """Every VM whose `FLEET_TAG` is this fleet's, or an error: never part of them."""

    def lookup(self, ids: Collection[str]) -> Sequence[Instance]:
        """This fleet's VMs among `ids`. Leave one out only if the cloud says that there is no such VM of ours.

        Override this wherever the cloud can be asked by id. It may lag as listings do.
        """
        return [instance for instance in self.list() if instance.id in ids]

    @abstractmethod
    def terminate(self, ids: Collection[str]) -> Mapping[str, ProviderError]:
        """Begin to delete these VMs and all that was created for them, and return the failures by id.

        One bad id must not save the others, and a VM that is already gone is no failure.
        The controller passes only ids that `list` or `lookup` gave, and repeats the call until they are gone.
        """

    def tidy(self) -> None:
        """Finish what a crash left half done. `run` calls it after each listing; `plan` and `status` do not."""
        return

    def doubt(self) -> str | None:
        """What to tell the user of VMs that the last `list` left out because they may or may not be ours.

        It makes no call. Such a VM is never used or terminated, so name it, and say what to do.
        """
        return None

    def console(self, instance_id: str) -> str | None:
        """The end of the VM's boot output, if the cloud keeps it."""
        return None

    def cloud_checks(self, machines: Sequence[Machine[OptionsT]]) -> Mapping[str, Check]:
        """By name, what `doctor` checks once for the cloud, after `list` has shown that the credentials work."""
        return {}

    def machine_checks(self, rehearsal: Rehearsal[OptionsT]) -> Mapping[str, Check]:
        """By name, what `doctor` checks for each machine. They run in order; call the cloud only inside them."""

        def verified() -> Sequence[Finding]:
            if type(self).verify is Provider.verify:
                return [Finding.unchecked("this provider has no checks of a machine")]
            try:
                self.verify(rehearsal.machine)
            except InvalidRequest as error:
                return [Finding.failed("", str(error))]
            return [Finding.ok(f"the provider has no objection to {rehearsal.machine.type}")]

        return {"machine": verified}

    def policy(self, machines: Sequence[Machine[OptionsT]]) -> Policy | None:
        """The least permissions with which the controller can run these machines."""
        return None
