"""The runtime: the kernel loader and its cache, the thread pool, and the task list."""
