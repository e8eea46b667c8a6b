"""Decides what each request may load and save while SGLang's scheduler serves it.

`admission` sees a request as it joins the queue, and uses `request_params`, `outputs` and
`request_keys`. `prefix_repair` saves lost pages again, and `bypass_guard` keeps SGLang's storage
threads away from the store when a page's hash would not describe its KV.
"""
