# Ubuntu 23.10 and later give no rights in a user namespace that an unprivileged, unconfined program has made.
# This profile confines nothing: it gives intentcage a name under which it may make one. The service does not need it.
# A controller that calls Client.embedded borrows it with: aa-exec -p intentcage -- python3 controller.py

abi <abi/4.0>,

profile intentcage /opt/intentcage/bin/intentcage flags=(unconfined) {
  userns,

  include if exists <local/intentcage>
}
