"""One study a file, and the three ways of steering in one."""
