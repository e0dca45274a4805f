"""What an average keeps beside the parameters' state: the buffers, and a teacher."""
