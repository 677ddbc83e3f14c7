"""Finds the cases that a change can reach, so that the others need not be measured.

The cases that are measured after a change
------------------------------------------

A comment, the layout, or a function's place in its file
    None.
A docstring
    Those whose code reads docstrings.
A function, with its defaults
    Those that run or compile it, in their setup too. All, if it runs during the import.
A constant, a table or a class attribute
    Those whose code or data names it, or anything that is computed from it, and those whose calls
    import its module.
A class that a decorator, a metaclass or `__init_subclass__` is handed
    All that load the module.
Any other statement that an import runs
    All that load the module.
A data file or a compiled library
    Those that open it, in any language or process.
A benchmark
    Its own cases.
Dependencies, or the interpreter
    All.

A case that starts a process, leaves a thread or task running, calls Python from a native thread, or
sets a tracer of its own, is measured if any module that it loads has other code. Commands are
always measured, and so is everything on macOS.

The comparison also lists the changed functions that no case runs, as `uncovered`. If the change
reaches no case at all, the summary begins with them. The list is left empty where over 200 cases
are reached, or a case is new.

How that is found
-----------------

A *trace* lists the project's functions that a case ran, from its setup on, and the files that it
opened. Each case is traced in a process of its own, so that no cache filled by another hides
anything. The suite's import has a trace too, which counts for every case.

The two revisions' modules are compared as syntax trees. A changed value is followed by its name,
through imports and assignments, to the functions that can read it. Code that looks into a module by
a computed name, or keeps a module that it finds by one, can read any of its values. Code that asks
whether a name exists, with `hasattr` or a `try`, reads that name. A template, a script or a
compiled library's source reads a value if it names both the value and its module.

Only the edits in modules that a case loads, or that the suite's import does, count for that case.
If only the bodies of ordinary functions differ there, one side's trace decides. Otherwise both
sides must also make the same number of calls of each function, and import the same modules in the
same order. That includes a change to a signature, a decorator, a generator or the order of imports.

The code of installed libraries is not read. So a value or a docstring that only a library looks up,
in a module that none of the project's code hands to it, is noticed only if it changes those counts.

A rare call may run other code than the first two. So a case is watched for 0.4 s, or 3 s if its
code names a changed function, and for at most 10,000 calls. A large suite shares 3 s and 20 s among
its cases. Code that runs more rarely than that is not seen, which is why each nightly run also
measures five of the cases that it left out. It reports a change in one of those as a fault in
fused-bench.

Traces are kept with the build, under a checksum. They are made again if the suite, the environment
variables, the machine or any outside file that a case read has changed. A case that fails under the
tracer is measured.
"""
