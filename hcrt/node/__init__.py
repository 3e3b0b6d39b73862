"""Every rank but 0: it holds modules in worker processes, and never runs user code itself."""
