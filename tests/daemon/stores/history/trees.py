"""All of a tree that an undo must bring back."""

import os
import stat


def exactly(folder):
    """For each path: its mode, owner, attributes, content and time, and the first name of the same file."""
    found, first_names = {}, {}
    for path in sorted(os.path.join(top, name) for top, *both in os.walk(folder) for names in both for name in names):
        status, name = os.lstat(path), os.path.relpath(path, folder)
        facts = [status.st_mode, status.st_uid, status.st_gid]
        facts.append({key: os.getxattr(path, key) for key in os.listxattr(path, follow_symlinks=False)})
        if stat.S_ISREG(status.st_mode):
            with open(path, "rb") as file:
                facts += hash(file.read()), status.st_size, status.st_mtime_ns
        elif stat.S_ISLNK(status.st_mode):
            facts.append(os.readlink(path))
        found[name] = *facts, first_names.setdefault(status.st_ino, name)
    return found


def differences(folder, then, *since):
    """From the tree `then`. A content that has changed places with another in the trees `since` may have a later time."""
    now = exactly(folder)
    names = [name for name, facts in then.items() if stat.S_ISREG(facts[0])]
    trees = [then, *since]
    contents = {x[name][4] for x in trees for y in trees for name in x if name in y and x[name][4] != y[name][4]}
    for name in names:
        if then[name][4] in contents and len(now.get(name, ())) == len(then[name]) and now[name][6] > then[name][6]:
            now[name] = *now[name][:6], *then[name][6:7], now[name][7]
    return {name: (then.get(name), now.get(name)) for name in {*then, *now} if then.get(name) != now.get(name)}
