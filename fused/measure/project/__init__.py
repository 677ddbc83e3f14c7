"""A user's project: its configuration, its commits and their builds.

How revisions are built
-----------------------

Each revision is copied to the cache, and installed in a thin virtual environment that also sees
your own packages. So torch is never reinstalled, and your checkout and environment are only read.
The working tree includes every file that git does not ignore, and those over 64 MiB are linked
rather than copied. The 32 latest builds are kept.

- By default pip builds a wheel, and a project with nothing to build is put on the path. asv's
  `build_command`, `install_command`, `install_timeout` and `repo_subdir` are followed, unless
  `--build` replaces them.
- Requirements that your environment lacks are installed in the cache, once for all revisions. So
  are those of a build command such as `pip install poetry`. A note names any that cannot be.
- On Linux, a revision needs no wheel if it differs from one that has been built only in files which
  that build merely copied into the wheel, or never opened. It gets the same installation, compiled
  extensions included, with those files and their bytecode replaced. This takes setuptools, flit,
  Hatch or Poetry, with no build steps of the project's own and no version from git.
- Only the first environment of asv's matrix is used, on the running Python and without conda. Its
  pins outrank the project's. `history` and `nightly` stop if one cannot be installed, since they
  would store results under it.
- In a conda configuration, pip is asked only for `pip+` names, installed packages and a few
  well-known ones, since the same name on PyPI may be anyone's. As in conda, `1.26` means any
  1.26.x.

macOS is supported but untested. Only on Linux are the two sides pinned to a core, other processes'
time left out of a call's, and work that goes on after a call waited for.

The repository's other packages
-------------------------------

The working tree's build includes edits in submodules, and in files that are marked
`assume-unchanged` or `skip-worktree`.

The other packages of the repository come from the same revision, and no index is asked for them:

A dependency, and also a workspace member or a path in uv's, Poetry's, PDM's or Hatch's settings
    Built as a wheel.
A path in `requirements`, or in a file that it names with `-r`
    Built as a wheel.
Any other workspace member, or one that your environment or `PYTHONPATH` takes from the checkout
    Imported from the revision's source. If it has to be compiled, add its path to `requirements`.

A path dependency outside the repository is the same for every revision.

Whose code ran
--------------

A case fails, and names the file, if it loads code from your checkout in place of the revision's
copy. Today's suite and virtual environments are exempt. The check covers Python modules and
scripts, native libraries and programs, in the case's own process and in those that it starts.

A command is watched during one untimed run. A case's child processes are watched until its turns
begin, so only its first call pays for that. A case that has a single turn is watched throughout.

The check does not see files that are read as data, even for `exec`. It may also miss what a program
other than Python loads or starts in turn, unless that is part of a command and lives for some
milliseconds.

What is not on your disk
------------------------

git fetches nothing unless `repo` is a URL, and then only that repository. Each of these messages
gives the git command that gets what is lacking:

A submodule that you have not initialised, or a file's contents in Git LFS
    The revision is built without it, with a note.
A commit of an initialised submodule, or a file of a partial clone
    The build fails.
"""
