//! The Unix sockets on which the kubelet calls us.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt as _;
use std::path::Path;

use tokio::net::{UnixListener, UnixSocket};

pub(super) fn listen(path: &Path) -> io::Result<UnixListener> {
    let socket = UnixSocket::new_stream()?;
    socket.bind(path)?;
    // Nobody can connect before `listen`, so the socket is never open to other users.
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    socket.listen(64)
}
