"""What a power cut, a full disk or a cleaner does to a file."""


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def delete(path):
    path.unlink()


DAMAGES = (zero, cut_short, delete)
