//! Calling into a shared library that is only known at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int};
use std::fmt;

use anyhow::bail;
use libloading::os::unix::{Library as Handle, RTLD_GLOBAL, RTLD_LAZY};
use shardgate_core::problem::{Code, Problem};
use shardgate_core::text::printable;
use shardgate_core::vendor::Vendor;

use super::search;
use crate::observe::host::Host;

/// Declares C functions as methods of `Api`, and imports `Library`, `Outcome` and `Status`. The
/// declarations must match the library's header. Each function is looked up when it is called,
/// since an old driver may lack any of them.
macro_rules! interface {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $returned:ty;)*) => {
        use super::library::{Library, CallResult, Returned, Status};

        struct Api(Library);

        #[allow(non_snake_case, unsafe_code)]
        impl Api {$(
            fn $name(&self, $($argument: $type),*) -> CallResult<<$returned as Returned>::Value> {
                type Function = unsafe extern "C" fn($($type),*) -> $returned;
                // SAFETY: this is the header's signature, and every pointer is a live reference.
                unsafe { self.0.call(stringify!($name), |function: Function| function($($argument),*)) }
            }
        )*}
    };
}
pub(super) use interface;

/// A vendor's library. It is never unloaded, because it may leave threads running.
pub(super) struct Library {
    handle: &'static Handle,
    codes: &'static Codes,
    /// Replaces a prefix of each function's name: T-Head has `hgml` in place of `nvml`.
    pub(super) rename: Option<(&'static str, &'static str)>,
}

/// What an interface's status codes mean.
pub(super) struct Codes {
    pub(super) unsupported: &'static [c_int],
    pub(super) meanings: &'static [(c_int, &'static str)],
}

pub(super) type CallResult<T> = Result<T, Failure>;

#[derive(Debug, thiserror::Error)]
#[error("{function} {cause}")]
pub(super) struct Failure {
    function: String,
    cause: String,
    /// The library or the device lacks this function, which is not a fault.
    pub(super) unsupported: bool,
    pub(super) code: Option<c_int>,
}

/// What a C function returns.
pub(super) trait Returned {
    type Value;

    /// # Safety
    /// `self` must be what the function has just returned.
    unsafe fn interpret(self) -> Result<Self::Value, c_int>;
}

/// Zero is success.
#[repr(transparent)]
pub(super) struct Status(c_int);

/// A handle that only the library dereferences.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[repr(transparent)]
pub(super) struct Opaque(usize);

/// A `char[N]`, which need not be terminated.
#[repr(transparent)]
pub(super) struct Text<const N: usize>([u8; N]);

impl Library {
    /// Loads a vendor's library from the host, or else from where our own loader finds it.
    pub(super) fn open(host: &Host, vendor: Vendor, codes: &'static Codes) -> anyhow::Result<Self> {
        let names = vendor.profile().libraries;
        // With another --host-root, our own libraries are not the host's. We then use them only if
        // `LD_LIBRARY_PATH` is set.
        let may_use_own_loader =
            host.is_ours() || std::env::var_os("LD_LIBRARY_PATH").is_some_and(|it| !it.is_empty());
        let handle = match names.iter().find_map(|name| search::find_library(host, vendor, name)) {
            Some(path) => Some(load(host, vendor, path.as_os_str(), 0)?),
            None if may_use_own_loader => {
                names.iter().find_map(|name| load(host, vendor, name.as_ref(), 0).ok())
            }
            None => None,
        };
        let Some(handle) = handle else {
            bail!(
                "the host has no {}; install the driver, or set --driver-root",
                names.join(" or ")
            );
        };
        Ok(Self { handle, codes, rename: None })
    }

    pub(super) fn has(&self, function: &str) -> bool {
        // SAFETY: the address is never used.
        unsafe { self.handle.get::<*const ()>(function.as_bytes()) }.is_ok()
    }

    /// # Safety
    /// `F` must be the type of the function `name`, and `call` must keep its contract.
    pub(super) unsafe fn call<F: Copy, R: Returned>(
        &self,
        name: &str,
        call: impl FnOnce(F) -> R,
    ) -> CallResult<R::Value> {
        let function =
            self.rename.map_or(name.to_owned(), |(ours, theirs)| name.replacen(ours, theirs, 1));
        // SAFETY: the caller vouches for the type.
        let Ok(symbol) = (unsafe { self.handle.get::<F>(function.as_bytes()) }) else {
            let cause = "is missing from the library; upgrade the driver".to_owned();
            return Err(Failure { function, cause, code: None, unsupported: true });
        };
        // SAFETY: the value comes straight from the function.
        unsafe { call(*symbol).interpret() }.map_err(|code| {
            let meaning =
                self.codes.meanings.iter().find(|it| it.0 == code).map_or("error", |it| it.1);
            let cause = format!("failed: {meaning} ({code})");
            let unsupported = self.codes.unsupported.contains(&code);
            Failure { function, cause, code: Some(code), unsupported }
        })
    }
}

/// Calls a function that fills in a `T`.
pub(super) fn out<T: Default>(call: impl FnOnce(&mut T) -> CallResult<()>) -> CallResult<T> {
    // A newer driver's struct may be longer than the one that we declare.
    #[repr(C)]
    struct Padded<T>(T, [u8; 256]);
    let mut padded = Padded(T::default(), [0; 256]);
    call(&mut padded.0).map(|()| padded.0)
}

/// Like [`out`], for a fact that a device or an old library may not have. Any other failure stays
/// an error, so that no default passes for a fact.
pub(super) fn optional<T: Default>(
    call: impl FnOnce(&mut T) -> CallResult<()>,
) -> CallResult<Option<T>> {
    supported(out(call))
}

pub(super) fn supported<T>(outcome: CallResult<T>) -> CallResult<Option<T>> {
    outcome.map(Some).or_else(|failure| if failure.unsupported { Ok(None) } else { Err(failure) })
}

/// Lets `judge` find a fault in a health call's result. A failed call is a fault too, unless the
/// call is unsupported.
pub(super) fn health<T>(
    outcome: CallResult<T>,
    judge: impl FnOnce(T) -> Option<Problem>,
) -> Option<Problem> {
    let unreadable = |failure: Failure| Problem::usual(Code::Unreadable, failure.to_string());
    outcome.map_or_else(|failure| (!failure.unsupported).then(|| unreadable(failure)), judge)
}

/// The loader does not search the host for a library's dependencies, so we load each one that it
/// reports missing, and try again.
fn load(
    host: &Host,
    vendor: Vendor,
    library: &OsStr,
    depth: u8,
) -> anyhow::Result<&'static Handle> {
    const MAX_DEPTH: u8 = 8;
    let mut supplied = Vec::new();
    loop {
        // SAFETY: this runs the library's initialisers. The host's administrator is trusted.
        let error = match unsafe { Handle::open(Some(library), RTLD_LAZY | RTLD_GLOBAL) } {
            Ok(handle) => return Ok(Box::leak(Box::new(handle))),
            Err(error) => anyhow::Error::new(error).root_cause().to_string(),
        };
        let needed = error.split_once(": cannot open shared object file").map(|it| it.0);
        match needed.and_then(|name| search::find_library(host, vendor, name)) {
            Some(path) if depth < MAX_DEPTH && !supplied.contains(&path) => {
                load(host, vendor, path.as_os_str(), depth + 1)?;
                supplied.push(path);
            }
            _ => bail!("cannot load {}: {error}", library.display()),
        }
    }
}

impl Returned for Status {
    type Value = ();

    unsafe fn interpret(self) -> Result<(), c_int> {
        if self.0 == 0 { Ok(()) } else { Err(self.0) }
    }
}

impl Returned for u32 {
    type Value = Self;

    unsafe fn interpret(self) -> Result<Self, c_int> {
        Ok(self)
    }
}

impl Returned for *const c_char {
    type Value = Option<String>;

    unsafe fn interpret(self) -> Result<Self::Value, c_int> {
        // SAFETY: such a function returns null or a string that the library keeps.
        Ok((!self.is_null()).then(|| printable(&unsafe { CStr::from_ptr(self) }.to_string_lossy())))
    }
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl<const N: usize> fmt::Display for Text<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let bytes = self.0.split(|byte| *byte == 0).next().unwrap_or_default();
        f.write_str(printable(&String::from_utf8_lossy(bytes)).trim())
    }
}
