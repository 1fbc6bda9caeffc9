"""Show the invitations of `farstage serve --invite`, make another, or withdraw one. A running server follows."""

from engine.cli import flags
from engine.cluster.invitations import Invitations
from engine.config.settings import HostSettings
from engine.errors import SettingsError
from transport.address import WORKER_ID


def main() -> None:
    parser = flags.Parser(
        "engine.invite", __doc__, usage="farstage invite [new [NAME] | withdraw NAME] [--cache-dir DIR]"
    )
    parser.add_argument("action", nargs="?", default="list", choices=["list", "new", "withdraw"], help="default: list")
    parser.add_argument("name", nargs="?", default=None, metavar="NAME")
    flags.add_fields(parser, "stage 0's", "cache_dir")
    given = vars(parser.parse_intermixed_args())
    with flags.command():
        invitations = Invitations(flags.read(HostSettings, given).cache_dir.expanduser())
        name = given["name"]
        if name is not None and (given["action"] == "list" or not WORKER_ID.fullmatch(name)):
            raise SettingsError("a NAME goes with new or withdraw, and is ASCII letters, digits, dots and hyphens")
        if given["action"] == "list":
            _list(invitations)
        elif given["action"] == "new":
            with invitations.changing() as book:
                line = book.line(book.add(name))
            print(line)
        else:
            _withdraw(invitations, name)


def _list(invitations: Invitations) -> None:
    book = invitations.read()
    for invitation in book.standing:
        print(f"{invitation.name} ({'used' if invitation.is_used else 'not used yet'}):\n{book.line(invitation)}")
    if not book.standing:
        print("every invitation has been withdrawn; `farstage invite new` makes one")


def _withdraw(invitations: Invitations, name: str | None) -> None:
    with invitations.changing() as book:
        by_name = {invitation.name: invitation for invitation in book.standing}
        if name not in by_name:
            raise SettingsError(f"name the invitation to withdraw; there are: {', '.join(by_name) or 'none'}")
        by_name[name].is_withdrawn = True
    print(f"{name} is withdrawn; a running server drops that friend now")
