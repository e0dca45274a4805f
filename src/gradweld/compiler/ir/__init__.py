"""The intermediate representation: what an update computes, with no loop or device."""
