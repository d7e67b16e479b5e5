from .app import create_app as create_app
from .listening import serve as serve
from .settings.serving import ServerSettings as ServerSettings
