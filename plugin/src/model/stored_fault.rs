//! Stores a fault as 0.1.0 did, as the text under `fault`, with its code beside it.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use shardgate_core::reason::{Code, Reason};

#[derive(Deserialize, Serialize)]
struct Stored {
    fault: Option<String>,
    #[serde(rename = "faultCode", skip_serializing_if = "Option::is_none")]
    code: Option<String>,
}

pub(crate) fn serialize<S: Serializer>(fault: &Option<Reason>, to: S) -> Result<S::Ok, S::Error> {
    let (fault, code) = fault.clone().map(|it| (it.text, it.code.to_string())).unzip();
    Stored { fault, code }.serialize(to)
}

pub(crate) fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Reason>, D::Error> {
    let Stored { fault, code } = Stored::deserialize(from)?;
    let code = Code::known(code.as_deref()).unwrap_or(Code::DeviceFault);
    Ok(fault.map(|text| code.with(text)))
}
