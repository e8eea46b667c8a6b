"""Tests on the sources of real releases. They need no engine, and fetch wheels once."""
