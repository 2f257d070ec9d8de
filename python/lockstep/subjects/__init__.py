"""The trainers behind `lockstep fuzz --subject`, and the protocol that they share with a user's own."""

from lockstep.subjects.protocol import Answer, serve

__all__ = ["Answer", "serve"]
