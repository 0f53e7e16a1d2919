//! Stores a fault as its cause under `fault`, with its code and remedy beside it.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shardgate_core::problem::{Code, Problem};

#[derive(Deserialize, Serialize)]
struct StoredFault {
    fault: Option<String>,
    #[serde(rename = "faultCode", skip_serializing_if = "Option::is_none")]
    code: Option<String>,
    #[serde(rename = "faultRemedy", skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
}

pub(crate) fn serialize<S: Serializer>(fault: &Option<Problem>, to: S) -> Result<S::Ok, S::Error> {
    let fault = fault.as_ref();
    let stored = StoredFault {
        fault: fault.map(|fault| fault.cause.clone()),
        code: fault.map(|fault| fault.code.to_string()),
        remedy: fault.map(|fault| fault.remedy.clone()),
    };
    stored.serialize(to)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Problem>, D::Error> {
    let StoredFault { fault, code, remedy } = StoredFault::deserialize(from)?;
    let code = Code::known(code.as_deref()).unwrap_or(Code::DeviceFault);
    Ok(fault.map(|cause| Problem::received(code, &cause, remedy.as_deref())))
}
