/* What a program that uses UCX does for itself: a context, a worker and a put. */
#include <string.h>
#include <ucp/api/ucp.h>

ucp_context_h open_context(void)
{
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    ucp_context_h context;
    return ucp_init(&params, NULL, &context) == UCS_OK ? context : NULL;
}

ucp_worker_h open_worker(ucp_context_h context)
{
    ucp_worker_params_t params = {0};
    ucp_worker_h worker;
    return ucp_worker_create(context, &params, &worker) == UCS_OK ? worker : NULL;
}

size_t worker_address(ucp_worker_h worker, void *buffer, size_t room)
{
    ucp_address_t *address;
    size_t size;
    if (ucp_worker_get_address(worker, &address, &size) != UCS_OK || size > room)
        return 0;
    memcpy(buffer, address, size);
    ucp_worker_release_address(worker, address);
    return size;
}

static int finish(ucp_worker_h worker, ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(worker);
    ucp_request_free(request);
    return status;
}

int put(ucp_worker_h worker, const void *peer, const void *packed, uint64_t target, const void *data, size_t size)
{
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = peer};
    ucp_request_param_t plain = {0};
    ucp_ep_h endpoint;
    ucp_rkey_h key;
    int status;
    if ((status = ucp_ep_create(worker, &params, &endpoint)) || (status = ucp_ep_rkey_unpack(endpoint, packed, &key)))
        return status;
    if (!(status = finish(worker, ucp_put_nbx(endpoint, data, size, target, key, &plain))))
        status = finish(worker, ucp_ep_flush_nbx(endpoint, &plain));
    ucp_rkey_destroy(key);
    return status;
}
