"""The Diffulex backend. Only `engine` and `loading` import Diffulex, and only in the actor."""
