"""Watches calls from inside their process: by function, by call stack and by torch op.

These files import nothing else from `fused`, and run on Python 3.10: workers load them beside any
revision of any project. What they return is plain data, since it crosses a pipe as JSON.
"""
