"""The part of systemd-logind that a kubelet's graceful shutdown uses. It talks to shutdown.go through files in /run."""
import os
import pathlib
import time

from jeepney import DBusAddress, HeaderFields, MessageType, new_method_return, new_signal
from jeepney.bus_messages import message_bus
from jeepney.io.blocking import open_dbus_connection

LONGEST_DELAY_MICROSECONDS = 3600 * 10**6

bus = open_dbus_connection("unix:path=/run/dbus/system_bus_socket", enable_fds=True)
bus.send_and_get_reply(message_bus.RequestName("org.freedesktop.login1"))
pathlib.Path("/run/logind-ready").touch()

released, inhibitor = os.pipe()
while True:
    call = bus.receive()
    if call.header.message_type != MessageType.method_call:
        continue
    if call.header.fields[HeaderFields.member] == "Inhibit":
        bus.send(new_method_return(call, "h", (inhibitor,)))
        break
    bus.send(new_method_return(call, "v", (("t", LONGEST_DELAY_MICROSECONDS),)))
os.close(inhibitor)
pathlib.Path("/run/logind-inhibited").touch()

while not os.path.exists("/run/logind-shutdown"):
    time.sleep(0.1)
manager = DBusAddress("/org/freedesktop/login1", interface="org.freedesktop.login1.Manager")
bus.send(new_signal(manager, "PrepareForShutdown", "b", (True,)))
os.read(released, 1)
pathlib.Path("/run/logind-allowed").touch()
