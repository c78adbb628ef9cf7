"""One buffer over several servers, built on the calls to one."""
