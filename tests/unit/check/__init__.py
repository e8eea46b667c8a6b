"""Tests of the static check on a made-up engine. The folders mirror `ucm_adapt/check`."""
