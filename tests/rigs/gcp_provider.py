"""A stand-in for Pulumi's GCP provider. It makes nothing, and writes each step to $GCP_STEPS.

While the file $GCP_STEPS.fault names a resource, making it fails once, as on a new API.
As under `compute.requireOsLogin`, each project has an `enable-oslogin` key that cannot be deleted.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from google.protobuf import empty_pb2, json_format
from pulumi.runtime.proto import plugin_pb2, provider_pb2, provider_pb2_grpc

from casemate.cloud import predicted

UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"


def _name(request):
    return request.urn.split("::", 3)[3]


def _predict(request, inputs):
    return predicted.outputs(request.type, _name(request), json_format.MessageToDict(inputs))


def _log(step, request):
    with Path(os.environ["GCP_STEPS"]).open("a") as file:
        file.write(json.dumps([step, request.type.rpartition(":")[2], _name(request)]) + "\n")


def _is_oslogin_item(resource_type, inputs):
    return resource_type.endswith(":ProjectMetadataItem") and inputs["key"] == "enable-oslogin"


def get_create_error(resource_type, inputs):
    """Return the error with which Google's provider refuses to create a resource, or None."""
    if _is_oslogin_item(resource_type, inputs):
        return f'key "enable-oslogin" already present in metadata for project "{inputs["project"]}"'
    return None


class Provider(provider_pb2_grpc.ResourceProviderServicer):
    def GetPluginInfo(self, request, context):
        return plugin_pb2.PluginInfo(version="10.2.0")

    def Configure(self, request, context):
        return provider_pb2.ConfigureResponse()

    def Check(self, request, context):
        return provider_pb2.CheckResponse(inputs=request.news)

    def Diff(self, request, context):
        # The engine then compares the inputs itself.
        return provider_pb2.DiffResponse()

    def Create(self, request, context):
        fault = Path(os.environ["GCP_STEPS"] + ".fault")
        if fault.exists() and fault.read_text() == _name(request):
            fault.unlink()
            context.abort(grpc.StatusCode.UNKNOWN, "googleapi: Error 403: SERVICE_DISABLED")
        if error := get_create_error(request.type, request.properties):
            context.abort(grpc.StatusCode.UNKNOWN, error)
        _log("create", request)
        identifier, state = _predict(request, request.properties)
        return provider_pb2.CreateResponse(id=identifier, properties=state)

    def Update(self, request, context):
        _log("update", request)
        return provider_pb2.UpdateResponse(properties=_predict(request, request.news)[1])

    def Delete(self, request, context):
        if _is_oslogin_item(request.type, request.properties):
            context.abort(grpc.StatusCode.UNKNOWN, "constraints/compute.requireOsLogin violated")
        _log("delete", request)
        return empty_pb2.Empty()

    def Invoke(self, request, context):
        result = predicted.call_result(request.tok, json_format.MessageToDict(request.args))
        return provider_pb2.InvokeResponse(**{"return": result})

    def Cancel(self, request, context):
        return empty_pb2.Empty()


def install(directory):
    """Returns a directory for the PATH."""
    directory.mkdir()
    program = directory / "pulumi-resource-gcp"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -P "{__file__}"\n')
    program.chmod(0o755)
    return directory


if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(4))
    provider_pb2_grpc.add_ResourceProviderServicer_to_server(Provider(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    server.wait_for_termination()
