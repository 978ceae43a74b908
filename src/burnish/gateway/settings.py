"""These are the settings of the gateway."""

from pydantic import Field

from burnish.core.settings import Settings


class GatewaySettings(Settings):
    """These settings control the server for outside agents. It starts when an episode first asks for its address."""

    host: str = Field(default="127.0.0.1", min_length=1)
    """The address to listen on."""
    port: int = Field(default=0, ge=0, le=65535)
    """The port to listen on. 0 picks any free port."""
    shared_key_env: str | None = Field(default=None, pattern=r"^[A-Za-z_]\w*$")
    """The environment variable that holds one key for the whole run, which NeMo Gym's model server needs."""
    max_request_mb: float = Field(default=16, gt=0)
    """The size of the largest request that is accepted."""
