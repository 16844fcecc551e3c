/* What a program that uses verbs does for itself: a protection domain, a queue pair and an RDMA write. */
#include <infiniband/verbs.h>
#include <string.h>

enum { PORT = 1, GID_INDEX = 1 };

struct ibv_pd *open_pd(const char *name)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = NULL;
    for (int i = 0; devices[i]; i++)
        if (!strcmp(ibv_get_device_name(devices[i]), name))
            context = ibv_open_device(devices[i]);
    ibv_free_device_list(devices);
    return context ? ibv_alloc_pd(context) : NULL;
}

int close_pd(struct ibv_pd *pd)
{
    struct ibv_context *context = pd->context;
    return ibv_dealloc_pd(pd) || ibv_close_device(context);
}

struct ibv_qp *open_qp(struct ibv_pd *pd)
{
    struct ibv_cq *cq = ibv_create_cq(pd->context, 4, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {
        .send_cq = cq, .recv_cq = cq, .cap = {4, 4, 1, 1, 0}, .qp_type = IBV_QPT_RC, .sq_sig_all = 1};
    return ibv_create_qp(pd, &attr);
}

int close_qp(struct ibv_qp *qp)
{
    struct ibv_cq *cq = qp->send_cq;
    return ibv_destroy_qp(qp) || ibv_destroy_cq(cq);
}

int number_of(struct ibv_qp *qp) { return qp->qp_num; }

/* The peer is on the same port, so its GID is ours. */
int connect_to(struct ibv_qp *qp, int peer)
{
    struct ibv_qp_attr attr = {
        .port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer, .max_dest_rd_atomic = 1, .max_rd_atomic = 1, .min_rnr_timer = 12,
        .timeout = 18, .retry_cnt = 7, .rnr_retry = 7,
        .ah_attr = {.is_global = 1, .port_num = PORT, .grh = {.sgid_index = GID_INDEX, .hop_limit = 1}}};
    const int states[] = {IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
    const int fields[] = {
        IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS,
        IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
            IBV_QP_MIN_RNR_TIMER,
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC};
    int status = ibv_query_gid(qp->context, PORT, GID_INDEX, &attr.ah_attr.grh.dgid);
    for (int i = 0; i < 3 && !status; i++) {
        attr.qp_state = states[i];
        status = ibv_modify_qp(qp, &attr, IBV_QP_STATE | fields[i]);
    }
    return status;
}

const char *rdma_write(struct ibv_qp *qp, uint64_t source, uint32_t size, uint32_t lkey, uint64_t target,
                       uint32_t rkey)
{
    struct ibv_sge piece = {source, size, lkey};
    struct ibv_send_wr *refused, request = {
        .sg_list = &piece, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {target, rkey}};
    struct ibv_wc completion;
    if (ibv_post_send(qp, &request, &refused))
        return "not posted";
    while (!ibv_poll_cq(qp->send_cq, 1, &completion))
        ;
    return ibv_wc_status_str(completion.status);
}
