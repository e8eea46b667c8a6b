"""Decides what each request may load and save while SGLang's scheduler serves it.

`admission` sees a request as it joins the queue, and uses `request_params`, `outputs` and
`request_keys`. `prefetches` and `backups` tell each of HiCache's operations which tokens it is for.
`bypass_guard` keeps SGLang's storage threads away from the store when a page's hash would not
describe its KV.
"""
