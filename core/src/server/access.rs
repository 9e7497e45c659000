//! Which token each call needs.

use subtle::ConstantTimeEq;

use crate::error::{Code, Error, Result};

const HEALTH: [&str; 3] = ["ServerLive", "ServerReady", "ModelReady"];
const HEALTH_SERVICE: &str = "/grpc.health.v1.Health/";
const CONTROL: [&str; 3] = ["RepositoryModelLoad", "RepositoryModelUnload", "Faults"];

#[derive(Clone, Default)]
pub struct Access {
    pub token: Option<String>,
    /// It is good for every call. With none, `token` is.
    pub control_token: Option<String>,
}

impl Access {
    /// `call` is a gRPC method, with or without its service. A REST route is named after its twin.
    pub fn check(&self, call: &str, authorization: &[u8]) -> Result<()> {
        let name = call.rsplit('/').next().unwrap_or(call);
        let carries = |token: &String| match authorization.split_at_checked("Bearer ".len()) {
            Some((scheme, given)) => {
                bool::from(given.ct_eq(token.as_bytes())) && scheme.eq_ignore_ascii_case(b"Bearer ")
            }
            None => false,
        };
        if HEALTH.contains(&name)
            || call.starts_with(HEALTH_SERVICE)
            || self.control_token.as_ref().is_some_and(carries)
        {
            return Ok(());
        }
        if !self.token.as_ref().is_none_or(carries) {
            return Err(Error::new(Code::Unauthenticated, "The token is missing or wrong."));
        }
        if self.control_token.is_some() && CONTROL.contains(&name) {
            let code = if self.token.is_some() { Code::PermissionDenied } else { Code::Unauthenticated };
            return Err(Error::new(code, "This call needs the control token."));
        }
        Ok(())
    }
}
