"""One formula fitted many times: by response, by group or by window."""
